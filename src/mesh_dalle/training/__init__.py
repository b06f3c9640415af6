"""From a config to a finished run, on either engine: its inputs, the token cache, the loop and stop signals."""
