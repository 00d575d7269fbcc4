"""What a recording hands to a replay. Nothing here changes once it is made."""
