"""`baton up --ray`: workers as actors in placement groups. Only this package imports Ray."""
