//! The report as one page that needs no other file, no script and no network.

use super::plots::{Plot, Section};
use super::table::{Legends, Table, escape_html};
use super::{explanation, grid, notes, prose, stream_tables, tables};
use crate::tools::bench::results::{Report, ScenarioReport};
use crate::tools::bench::scenario::Measure;

const STYLE: &str = include_str!("style.css");

pub fn page(report: &Report, plots: &[Plot]) -> String {
    let plots_of = |section: Section| {
        let figures = plots.iter().filter(|plot| plot.section == section);
        let figures: String = figures.map(|plot| format!("<figure>{}</figure>\n", plot.svg)).collect();
        format!("<div class=\"plots\">\n{figures}</div>\n")
    };
    let mut sections: Vec<(String, String)> = Vec::new();
    let mut legends = Legends::default();
    let mut add = |table: Option<Table>, lead: String| {
        sections.extend(table.map(|table| (table.title.clone(), lead + &table.html(legends.first_use(&table)))));
    };
    add(tables::targets(report), String::new());
    let about = |scenario: &ScenarioReport| format!("<p>{}</p>\n", escape_html(&prose::load(&scenario.settings)));
    for scenario in &report.scenarios {
        let findings = explanation::findings(scenario).into_iter().map(|it| format!("<p>{}</p>\n", escape_html(&it)));
        let plot = plots_of(Section::Explanation(scenario.name.clone()));
        add(explanation::table(scenario), findings.collect::<String>() + &plot);
    }
    if report.grid.is_empty() {
        add(tables::throughput(report), plots_of(Section::Throughput));
        for scenario in report.measuring(Measure::Latency) {
            add(
                tables::latency(report, scenario),
                about(scenario) + &plots_of(Section::Latency(scenario.name.clone())),
            );
            add(tables::held_rates(scenario), String::new());
        }
        add(tables::footprint(report), String::new());
        add(stream_tables::throughput(report), plots_of(Section::Stream));
        add(stream_tables::restart(report), String::new());
    } else {
        for scenario in &report.scenarios {
            add(grid::table(report, scenario), about(scenario) + &plots_of(Section::Grid(scenario.name.clone())));
            add(tables::held_rates(scenario), String::new());
        }
    }
    add(stream_tables::disk(report), String::new());
    add(tables::jitter(report), String::new());

    let notes: String = notes::all(report).iter().map(|note| format!("<li>{}</li>\n", escape_html(note))).collect();
    if !notes.is_empty() {
        let after_targets = usize::from(tables::targets(report).is_some());
        sections.insert(after_targets, ("Notes".into(), format!("<ul class=\"notes\">\n{notes}</ul>\n")));
    }
    let loads = report.scenarios.iter().map(|scenario| (scenario.name.clone(), prose::load(&scenario.settings)));
    sections.push(("Scenarios".into(), definitions(loads)));

    let (mut links, mut body) = (String::new(), String::new());
    for (index, (title, content)) in sections.iter().enumerate() {
        let title = escape_html(title);
        links += &format!("<a href=\"#s{index}\">{title}</a>\n");
        body += &format!("<section id=\"s{index}\">\n<h2>{title}</h2>\n{content}</section>\n");
    }
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>corelay bench</title>\n<style>\n{STYLE}</style>\n</head>\n<body>\n\
         <h1>corelay bench</h1>\n{}<nav>\n{links}</nav>\n{body}</body>\n</html>\n",
        definitions(prose::conditions(report).into_iter())
    )
}

fn definitions(pairs: impl Iterator<Item = (String, String)>) -> String {
    let items = pairs.map(|(name, value)| format!("<dt>{}</dt><dd>{}</dd>\n", escape_html(&name), escape_html(&value)));
    format!("<dl>\n{}</dl>\n", items.collect::<String>())
}
