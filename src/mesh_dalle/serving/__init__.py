"""The web page and the HTTP API, on `Model` alone."""
