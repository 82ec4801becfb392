"""`review`: whether a change to a checkout of AITER or CK has made any attention kernel worse."""
