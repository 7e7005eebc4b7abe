"""The application: `fit`, `embed`, `load` and the commands. It uses only public names."""
