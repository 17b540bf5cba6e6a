from fleetlens.commands.analyze_report import print_text as print_text  # TEMP-ALIAS
