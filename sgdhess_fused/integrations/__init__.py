"""`correct()` inside other libraries' training loops. Import the module for the one in use."""
