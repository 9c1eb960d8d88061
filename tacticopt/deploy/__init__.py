"""Running stored engines in an application."""
