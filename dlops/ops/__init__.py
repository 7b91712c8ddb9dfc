"""The public ops. Each packs its arguments and hands them to `dlops.dispatch.call`."""
