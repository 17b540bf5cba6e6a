from fleetlens_collector.receivers.sockets import listen as listen  # TEMP-ALIAS
