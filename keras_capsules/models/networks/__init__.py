"""The ready-made networks. Each is a subclass that hands its encoder to `CapsuleClassifier`.

A new one gets a file here, its name in `models/__init__.py`, and an entry in `_catalog.py`.
"""
