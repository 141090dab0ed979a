"""Reports the non-finite forwards that no step judges, and undoes what they did to the buffers."""
