//! Draws line and bar charts as small, standalone SVG.

use std::ops::Range;

use plotters::coord::Shift;
use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, ValueFormatter};
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

pub const WIDTH: u32 = 760;
pub const PLOT_HEIGHT: u32 = 330;
const TITLE_HEIGHT: u32 = 34;
const LEGEND_ROW_HEIGHT: i32 = 20;
const INK: RGBColor = RGBColor(40, 44, 52);
const GRID: RGBColor = RGBColor(226, 229, 233);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn<T = ()> = Result<T, DrawingAreaErrorKind<std::io::Error>>;

/// An axis with labelled ticks, from the first of which to the last it runs.
#[derive(Clone)]
pub struct Axis {
    title: String,
    log: bool,
    ticks: Vec<(f64, String)>,
}

impl Axis {
    /// There must be two ticks or more, in rising order.
    pub fn with_ticks(title: &str, log: bool, ticks: Vec<(f64, String)>) -> Self {
        Self { title: title.into(), log, ticks }
    }

    /// From zero to a round number that covers `values`.
    pub fn linear(title: &str, values: impl Iterator<Item = f64>, show: fn(f64) -> String) -> Self {
        let max = values.fold(1e-3, f64::max);
        let unit = 10f64.powf((max / 6.0).log10().floor());
        let step = [1.0, 2.0, 5.0].into_iter().map(|m| m * unit).find(|step| max / step <= 6.0).unwrap_or(10.0 * unit);
        let ticks = (0..=(max / step).ceil() as u32).map(|index| f64::from(index) * step);
        Self::with_ticks(title, false, ticks.map(|tick| (tick, show(tick))).collect())
    }

    /// Between round numbers that enclose `values`, which count as 1 if they are less.
    pub fn logarithmic(title: &str, values: impl Iterator<Item = f64>, show: fn(f64) -> String) -> Self {
        let (min, max) = values.fold((f64::MAX, 1.0), |(min, max), value| (value.min(min), value.max(max)));
        let min = min.clamp(1.0, max);
        let multiples: &[f64] = if max / min > 2e3 { &[1.0] } else { &[1.0, 2.0, 5.0] };
        let rounds: Vec<_> = (0..20).flat_map(|power| multiples.iter().map(move |m| m * 10f64.powi(power))).collect();
        let first = rounds.iter().rposition(|&round| round <= min).unwrap_or(0);
        let last = rounds.iter().position(|&round| round >= max).unwrap_or(rounds.len() - 1).max(first + 1);
        Self::with_ticks(title, true, rounds[first..=last].iter().map(|&tick| (tick, show(tick))).collect())
    }
}

impl Ranged for Axis {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (from, to): (i32, i32)) -> i32 {
        let Range { start, end } = self.range();
        let scale = |value: f64| if self.log { value.ln() } else { value };
        let share = (scale(value.clamp(start, end)) - scale(start)) / (scale(end) - scale(start));
        from + (f64::from(to - from) * share).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        self.ticks.iter().map(|(tick, _)| *tick).take(hint.max_num_points()).collect()
    }

    fn range(&self) -> Range<f64> {
        self.ticks[0].0..self.ticks[self.ticks.len() - 1].0
    }
}

impl ValueFormatter<f64> for Axis {
    fn format_ext(&self, value: &f64) -> String {
        self.ticks.iter().find(|(tick, _)| tick == value).map(|(_, label)| label.clone()).unwrap_or_default()
    }
}

/// How a series is named and drawn.
#[derive(Clone)]
pub struct Key {
    pub label: String,
    pub color: RGBColor,
}

pub struct Line {
    pub key: Key,
    pub points: Vec<(f64, f64)>,
}

pub struct Bar {
    pub color: RGBColor,
    pub value: f64,
    pub label: String,
}

pub struct BarGroup {
    pub name: String,
    pub bars: Vec<Bar>,
    /// Drawn as a mark across the first bar.
    pub target: Option<f64>,
}

/// Plotters scales a font's size down by a fifth in SVG.
pub fn font(size: u32, anchor: HPos) -> TextStyle<'static> {
    ("sans-serif", f64::from(size) * 1.24).into_font().color(&INK).pos(Pos::new(anchor, VPos::Center))
}

/// Draws the title and the legend, and has `body` fill the `height` below them.
pub fn frame(title: &str, keys: &[Key], height: u32, body: impl FnOnce(&Area) -> Drawn) -> String {
    let (mut x, mut y) = (16, TITLE_HEIGHT as i32 + 8);
    let mut places = Vec::new();
    for key in keys {
        let width = 36 + 7 * key.label.chars().count() as i32;
        if x > 16 && x + width > WIDTH as i32 {
            (x, y) = (16, y + LEGEND_ROW_HEIGHT);
        }
        places.push((x, y));
        x += width;
    }
    let top = (y + LEGEND_ROW_HEIGHT / 2) as u32;
    let mut svg = String::new();
    let draw = |root: Area| {
        root.fill(&WHITE)?;
        root.draw_text(title, &font(16, HPos::Left), (16, TITLE_HEIGHT as i32 / 2 + 2))?;
        for (key, (x, y)) in keys.iter().zip(places) {
            root.draw(&Rectangle::new([(x, y - 4), (x + 16, y + 3)], key.color.filled()))?;
            root.draw_text(&key.label, &font(13, HPos::Left), (x + 22, y))?;
        }
        body(&root.split_vertically(top).1)?;
        root.present()
    };
    draw(SVGBackend::with_string(&mut svg, (WIDTH, top + height)).into_drawing_area())
        .expect("a string takes every write");
    svg
}

/// Draws the axes and their grid, and returns the chart that they span.
pub fn axes<'a, 'b>(
    area: &'a Area<'b>,
    x: &Axis,
    y: &Axis,
) -> Drawn<ChartContext<'a, SVGBackend<'b>, Cartesian2d<Axis, Axis>>> {
    let mut builder = ChartBuilder::on(area);
    builder.margin(12).margin_right(32).x_label_area_size(44).y_label_area_size(76);
    let mut chart = builder.build_cartesian_2d(x.clone(), y.clone())?;
    let mut rings = chart.configure_mesh();
    rings.x_labels(x.ticks.len()).y_labels(y.ticks.len()).max_light_lines(0).bold_line_style(GRID).axis_style(GRID);
    rings.label_style(font(12, HPos::Left)).axis_desc_style(font(13, HPos::Left));
    rings.x_desc(&x.title).y_desc(&y.title).draw()?;
    Ok(chart)
}

pub fn lines(title: &str, x: Axis, y: Axis, lines: &[Line]) -> String {
    /// A line with more points than this is a curve, and gets no dots.
    const DOTTED_POINTS_MAX: usize = 16;
    let keys: Vec<_> = lines.iter().map(|line| line.key.clone()).collect();
    frame(title, &keys, PLOT_HEIGHT, |area| {
        let mut chart = axes(area, &x, &y)?;
        // The first line matters most, so it goes on top.
        for Line { key, points } in lines.iter().rev() {
            let dot = if points.len() <= DOTTED_POINTS_MAX { 3 } else { 0 };
            chart.draw_series(LineSeries::new(points.clone(), key.color.filled().stroke_width(2)).point_size(dot))?;
        }
        Ok(())
    })
}

/// Horizontal bars on one scale, each labelled with its figure.
pub fn bars(title: &str, keys: &[Key], groups: &[BarGroup]) -> String {
    const BAR: i32 = 16;
    const GAP: i32 = 12;
    const LEFT: i32 = 150;
    const LABEL_ROOM: i32 = 130;
    let values = groups.iter().flat_map(|group| group.bars.iter().map(|bar| bar.value).chain(group.target));
    let max = values.fold(f64::MIN_POSITIVE, f64::max);
    let x_of = |value: f64| LEFT + (value / max * f64::from(WIDTH as i32 - LEFT - LABEL_ROOM)).round() as i32;
    let height = GAP + groups.iter().map(|group| group.bars.len() as i32 * BAR + GAP).sum::<i32>();
    frame(title, keys, height as u32, |area| {
        let mut y = GAP;
        for group in groups {
            area.draw_text(&group.name, &font(13, HPos::Right), (LEFT - 10, y + group.bars.len() as i32 * BAR / 2))?;
            for (index, bar) in group.bars.iter().enumerate() {
                let mut end = x_of(bar.value);
                area.draw(&Rectangle::new([(LEFT, y + 1), (end.max(LEFT + 1), y + BAR - 1)], bar.color.filled()))?;
                if let Some(x) = group.target.filter(|_| index == 0).map(x_of) {
                    area.draw(&Rectangle::new([(x - 1, y - 2), (x + 1, y + BAR + 1)], TARGET_COLOR.filled()))?;
                    // The label belongs to the bar, and steps past the mark only when they would collide.
                    if x < end + 12 + 7 * bar.label.chars().count() as i32 {
                        end = end.max(x);
                    }
                }
                area.draw_text(&bar.label, &font(12, HPos::Left), (end + 6, y + BAR / 2))?;
                y += BAR;
            }
            y += GAP;
        }
        Ok(())
    })
}

pub const TARGET_COLOR: RGBColor = INK;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tools::bench::units::show_count;

    fn labels(axis: Axis) -> String {
        axis.ticks.into_iter().map(|(_, label)| label).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn axes_enclose_their_values_with_round_ticks() {
        assert_eq!(labels(Axis::linear("", [9.3].into_iter(), show_count)), "0 2 4 6 8 10");
        assert_eq!(labels(Axis::logarithmic("", [30.0, 150.0].into_iter(), show_count)), "20 50 100 200");
        assert_eq!(labels(Axis::logarithmic("", [0.0, 30e3].into_iter(), show_count)), "1 10 100 1k 10k 100k");
        assert_eq!(labels(Axis::logarithmic("", [10.0].into_iter(), show_count)), "10 20");
    }
}
