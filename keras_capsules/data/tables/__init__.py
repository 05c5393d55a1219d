"""What the layouts of tables share: their text, their columns and the files that they name."""
