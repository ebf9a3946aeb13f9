"""A stand-in for Qualcomm's SDK, scripted by the JSON file that QDC_SCRIPT names."""
