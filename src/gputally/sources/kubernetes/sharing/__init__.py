"""Each way of asking for and sharing a GPU, read into stocks and grants in physical cards."""
