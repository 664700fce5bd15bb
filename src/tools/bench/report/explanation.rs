//! Where a scenario's slowest deliveries spent their time: in words, as a table and as a plot.

use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::chart::{Key, WIDTH, font, frame};
use super::table::{Table, figures, words};
use super::tables::case_name;
use crate::tools::bench::explain::{Breakdown, Explanation, Part, Side};
use crate::tools::bench::results::{Case, ScenarioReport};
use crate::tools::bench::units::show_nanos;

/// By [`Part::index`]. What lies outside the broker is grey.
const COLORS: [RGBColor; Part::COUNT] = [
    RGBColor(70, 74, 82),
    RGBColor(140, 145, 154),
    RGBColor(213, 94, 0),
    RGBColor(136, 34, 85),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(153, 153, 51),
    RGBColor(51, 34, 136),
    RGBColor(17, 119, 51),
    RGBColor(86, 180, 233),
    RGBColor(0, 114, 178),
    RGBColor(105, 110, 119),
    RGBColor(205, 209, 215),
    RGBColor(172, 177, 185),
];

/// The cases in which anything was matched. The others have a note that says why.
fn explained(scenario: &ScenarioReport) -> impl Iterator<Item = (&Case, &Explanation)> {
    let explained = scenario.cases.iter().filter_map(|case| Some((case, case.explanation.as_ref()?)));
    explained.filter(|(_, explanation)| explanation.all.mean_ns.is_some())
}

fn parts_seen(scenario: &ScenarioReport) -> Vec<Part> {
    Part::all().filter(|&part| explained(scenario).any(|(_, it)| it.all.portion(part).is_some())).collect()
}

fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

fn groups(explanation: &Explanation) -> [(&'static str, &Breakdown); 2] {
    [("slowest 1%", &explanation.slowest), ("all", &explanation.all)]
}

/// A few sentences for each case.
pub fn findings(scenario: &ScenarioReport) -> Vec<String> {
    let finding = |(case, explanation): (&Case, &Explanation)| {
        let Explanation { slowest, threshold_ns, shares_clock, .. } = explanation;
        let largest = slowest.parts.iter().max_by(|a, b| a.share.total_cmp(&b.share))?;
        let on = |side: Side| percent(slowest.share(|other| other == side));
        let responder = slowest.portion(Part::Responder).map(|it| format!("{} at the responder, ", percent(it.share)));
        let responder = responder.unwrap_or_default();
        let sides = format!(" ({} before it, {responder}{} after it)", on(Side::Before), on(Side::After));
        Some(format!(
            "{}: the slowest 1% took {} or more, and {} of those {} were matched. They spent {} of their time outside \
             the broker{}. The largest part is {}, with {}: {}.",
            case_name(scenario, case),
            show_nanos(*threshold_ns as f64),
            slowest.matched,
            slowest.deliveries,
            percent(slowest.outside_share?),
            if *shares_clock { &sides } else { "" },
            largest.part.name(),
            percent(largest.share),
            largest.part.meaning(),
        ))
    };
    explained(scenario).filter_map(finding).collect()
}

pub fn table(scenario: &ScenarioReport) -> Option<Table> {
    let parts = parts_seen(scenario);
    let mut rows = Vec::new();
    for (case, explanation) in explained(scenario) {
        for (group, breakdown) in groups(explanation) {
            let mut row = vec![
                case_name(scenario, case),
                group.into(),
                explanation.sampling.clone().unwrap_or_default(),
                format!("{} of {}", breakdown.matched, breakdown.deliveries),
                breakdown.mean_ns.map(show_nanos).unwrap_or_default(),
                breakdown.outside_share.map(percent).unwrap_or_default(),
            ];
            let mean = |part| breakdown.portion(part).map(|portion| show_nanos(portion.mean_ns.round()));
            row.extend(parts.iter().map(|&part| mean(part).unwrap_or_default()));
            rows.push(row);
        }
    }
    let meanings: String = parts.iter().map(|part| format!(" {}: {}.", part.name(), part.meaning())).collect();
    let headings = ["Sampling", "Matched", "Mean", "Outside"].into_iter().chain(parts.iter().map(|part| part.name()));
    Table::new(
        &format!("Where the time went: {}", scenario.name),
        &format!(
            "The mean latency of the deliveries that the server timed too, the share of it outside the broker, and the \
             parts that it is the sum of.{meanings}"
        ),
        [words("Server"), words("Deliveries")].into_iter().chain(headings.map(figures)).collect(),
        rows,
    )
}

/// Each bar is a whole latency, since the slowest would leave no room to see the parts of the others.
pub fn plot(scenario: &ScenarioReport) -> Option<String> {
    const LINE: i32 = 20;
    const GAP: i32 = 8;
    const LEFT: i32 = 100;
    const RIGHT: i32 = WIDTH as i32 - 90;
    /// A narrower part gets no label.
    const LABELLED_MIN: i32 = 36;
    let key = |part: Part| Key { label: part.name().into(), color: COLORS[part.index()] };
    let keys: Vec<_> = parts_seen(scenario).into_iter().map(key).collect();
    let height = GAP + explained(scenario).count() as i32 * (3 * LINE + GAP);
    let title = format!("{}: shares of the mean latency, with those outside the broker in grey", scenario.name);
    (!keys.is_empty()).then(|| {
        frame(&title, &keys, height as u32, |area| {
            let mut y = GAP;
            for (case, explanation) in explained(scenario) {
                area.draw_text(&case_name(scenario, case), &font(13, HPos::Left), (16, y + LINE / 2))?;
                for (group, breakdown) in groups(explanation) {
                    y += LINE;
                    let (middle, mut share) = (y + LINE / 2, 0.0);
                    let x_of = |share: f64| LEFT + (share * f64::from(RIGHT - LEFT)).round() as i32;
                    area.draw_text(group, &font(12, HPos::Right), (LEFT - 8, middle))?;
                    for portion in &breakdown.parts {
                        let (from, to, color) =
                            (x_of(share), x_of(share + portion.share), COLORS[portion.part.index()]);
                        share += portion.share;
                        area.draw(&Rectangle::new([(from, y + 1), (to, y + LINE - 1)], color.filled()))?;
                        if to - from >= LABELLED_MIN {
                            let is_pale = u32::from(color.0) + 2 * u32::from(color.1) > 500;
                            let style = font(12, HPos::Center).color(if is_pale { &BLACK } else { &WHITE });
                            area.draw_text(&percent(portion.share), &style, ((from + to) / 2, middle))?;
                        }
                    }
                    let mean = breakdown.mean_ns.map_or("none matched".into(), show_nanos);
                    area.draw_text(&mean, &font(12, HPos::Left), (x_of(share) + 8, middle))?;
                }
                y += LINE + GAP;
            }
            Ok(())
        })
    })
}
