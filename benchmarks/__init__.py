"""Speed and accuracy of jaxmle beside its peers. Run from the project's root."""
