"""An emulator that runs Metal kernel text on a CPU. docs/metal.md says what it can and cannot show."""
