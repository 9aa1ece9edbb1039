"""Find out whether the user's own command resumes exactly, by running it with and without stops."""
