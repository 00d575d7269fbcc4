"""Says where a difference between two runs comes from. Each module revises findings that the comparison has made."""
