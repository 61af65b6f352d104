"""What only programs written against earlier releases need. `common/_moved.py` alone leads here."""
