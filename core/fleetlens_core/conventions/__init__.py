"""Reading messages and tool calls in any framework's shape, for the collector and the pages."""
