"""Where each mark of a chart goes; pages/templates/charts.html draws them as SVG.

Positions are shares of the chart's width and height, so a chart fits any screen and either colour
scheme without a script, in the console and in a report alike.
"""
