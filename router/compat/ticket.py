from router.scheduling.ticket import Ticket

__all__ = ["Ticket"]
