"""The text that the miniature model is calibrated on."""

TEXT = """\
A kiln is loaded from the back, the large pieces first and the small ones in the gaps that they leave.
The fire is kept low for some hours, because clay that looks dry still holds water, and steam would burst it.
After that the heat may rise by 100 degrees an hour. Cones of known melting point stand behind the spy hole,
and when the second of them bends, the firing is over. Nobody opens the door before the next evening.
Every pot comes out about a tenth smaller than it went in. Does it still hold water? Fill it, and wait.
"""
