"""What `envherd.tianshou` needs in its workers."""
