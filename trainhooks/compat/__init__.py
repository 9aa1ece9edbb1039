"""Every patch of another library and every use of its private API. Each has its reason here, and a test."""
