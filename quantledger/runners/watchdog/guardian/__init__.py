"""The small process that stands between quantledger and one child tree.

One starts for every command, under `python -I -S`, so this package imports only its own modules,
relatively, and the cheapest of the standard library: no typing, dataclasses, pathlib or re.
"""
