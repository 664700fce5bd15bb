//! Draws a figure against the values of a setting, with the spread between runs.

use plotters::prelude::*;

use super::chart::{Axis, Key, PLOT_HEIGHT, axes, frame};

/// How much of the room between two values the series spread over, so that their whiskers do not hide each other.
const DODGE: f64 = 0.3;
const CAP_PIXELS: i32 = 4;

/// A figure, and the lowest and the highest run.
#[derive(Clone, Copy)]
pub struct Estimate {
    pub value: f64,
    pub min: f64,
    pub max: f64,
}

pub struct Series {
    pub key: Key,
    /// Each with the place of its value among the setting's.
    pub points: Vec<(usize, Estimate)>,
}

/// A server that the setting does not apply to, drawn as a band across the plot.
pub struct Reference {
    pub key: Key,
    pub estimate: Estimate,
}

pub fn draw(
    title: &str,
    (setting, values): (&str, &[String]),
    y: Axis,
    series: &[Series],
    others: &[Reference],
) -> String {
    let (left, right) = (-0.5, values.len() as f64 - 0.5);
    let ticks = values.iter().enumerate().map(|(place, value)| (place as f64, value.clone()));
    let ticks = [(left, String::new())].into_iter().chain(ticks).chain([(right, String::new())]);
    let x = Axis::with_ticks(setting, false, ticks.collect());
    let keys: Vec<_> = series.iter().map(|it| it.key.clone()).chain(others.iter().map(|it| it.key.clone())).collect();
    frame(title, &keys, PLOT_HEIGHT, |area| {
        let mut chart = axes(area, &x, &y)?;
        for Reference { key, estimate: Estimate { value, min, max } } in others {
            chart.draw_series([Rectangle::new([(left, *max), (right, *min)], key.color.mix(0.15).filled())])?;
            chart.draw_series(LineSeries::new([(left, *value), (right, *value)], key.color.stroke_width(2)))?;
        }
        for (index, Series { key, points }) in series.iter().enumerate() {
            let shift = DODGE * ((index as f64 + 0.5) / series.len() as f64 - 0.5);
            let points = points.iter().map(|&(place, estimate)| (place as f64 + shift, estimate));
            let (line, pen) = (points.clone().map(|(x, estimate)| (x, estimate.value)), key.color.stroke_width(2));
            chart.draw_series(LineSeries::new(line, key.color.mix(0.45).stroke_width(1)))?;
            for (x, Estimate { value, min, max }) in points {
                let cap = |y| EmptyElement::at((x, y)) + PathElement::new([(-CAP_PIXELS, 0), (CAP_PIXELS, 0)], pen);
                chart.draw_series([PathElement::new([(x, min), (x, max)], pen)])?;
                chart.draw_series([cap(min), cap(max)])?;
                chart.draw_series([Circle::new((x, value), 4, key.color.filled())])?;
            }
        }
        Ok(())
    })
}
