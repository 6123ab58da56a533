"""`IntentRouter`: routes free text to one of a closed set of labels."""
