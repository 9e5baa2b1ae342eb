from router.scheduling.dispatcher import Dispatcher, Ticket

__all__ = ["Dispatcher", "Ticket"]
