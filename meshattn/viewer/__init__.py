"""Results in the browser. It needs the extra `view`."""
