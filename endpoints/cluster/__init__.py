"""The app as Ray Serve replicas, behind one front that keeps conversations together."""
