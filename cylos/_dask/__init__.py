"""Lazy losses of Dask arrays. Imported when a loss first meets one."""
