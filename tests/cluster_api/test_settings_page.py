from scripts.settings_table import PAGE, render


def test_the_page_lists_the_present_settings():
    assert PAGE.read_text() == render(), "run `make docs`"
