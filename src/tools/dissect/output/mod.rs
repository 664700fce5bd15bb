//! Prints items in the chosen form. Nothing from a capture reaches the output as a control character.

mod json;
mod out;
mod stats;
mod tally;
mod text;

pub use out::{Out, one_line};

use super::item::{Item, Notice};
use crate::protocol::Sender;
use stats::Stats;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Form {
    #[default]
    Summary,
    Tree,
    Json,
    Stats {
        /// Rows per table, or 0 for all.
        top: usize,
        as_json: bool,
    },
}

pub struct Printer<'a> {
    pub out: Out<'a>,
    form: Form,
    shows_utc: bool,
    /// What every line from one place starts with. A frame often has hundreds.
    prefix: Vec<u8>,
    /// The frame, the connection and the side that it is for.
    prefixed: Option<(u64, u64, Sender)>,
    stats: Stats,
}

impl<'a> Printer<'a> {
    pub fn new(out: Out<'a>, form: Form, shows_utc: bool) -> Self {
        Self { out, form, shows_utc, prefix: Vec::new(), prefixed: None, stats: Stats::default() }
    }

    #[inline]
    pub fn print(&mut self, item: &Item<'_>) {
        if let Form::Stats { .. } = self.form {
            return self.stats.count(item);
        }
        let place = Some((item.place.stamp.frame, item.place.connection, item.place.sender));
        if self.prefixed != place {
            self.prefixed = place;
            self.prefix.clear();
            match self.form {
                Form::Json => json::write_place(&mut self.prefix, item),
                _ => text::write_place(&mut self.prefix, item, self.shows_utc),
            }
        }
        self.out.raw(&self.prefix);
        match self.form {
            Form::Json => json::write_operation(&mut self.out, item),
            Form::Tree => text::write_tree(&mut self.out, item),
            _ => text::write_summary(&mut self.out, item),
        }
        self.out.spill();
    }

    pub fn count(&mut self, notice: &Notice) {
        self.stats.count_notice(notice);
    }

    pub fn finish(&mut self) {
        if let Form::Stats { top, as_json } = self.form {
            self.stats.print(&mut self.out, top, as_json);
        }
    }
}
