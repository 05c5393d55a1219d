"""The functions of `ops`, made fast. Each is tested against its plain form. All are private."""
