"""From the user's files to indexed tars, and from those to the samples of each step."""
