"""Scripts that make the files the package ships."""
