//! Lists the NATS operations in a packet capture, in one pass and in bounded memory, whatever the capture holds.
//!
//! It does not decrypt TLS, and it does not read WebSocket.
//!
//! ```text
//! capture ─ packet ─ flows ─ connection ─ reassembly ─ direction ─ reader ─ requests ─ filter ─ output
//! ```

mod capture;
mod fields;
mod filter;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzz;
mod item;
mod nats;
mod output;
mod pool;
#[cfg(any(test, feature = "fuzzing"))]
mod synthetic;
mod tcp;
#[cfg(test)]
mod tests;
mod warnings;

use std::io::{self, Read, Write};

pub use filter::Filter;
pub use output::{Form, one_line};

use crate::subject::filter_matches;
use capture::{Capture, CaptureError, Frame};
use item::{Item, Notice, Observer, Operation, Place};
use nats::requests::Requests;
use output::{Out, Printer};
use tcp::flows::Flows;
use tcp::packet::{Packets, Unread};
use warnings::Warnings;

const NATS_PORT: u16 = 4222;

#[derive(Default)]
pub struct Settings {
    /// Beside 4222.
    pub ports: Vec<u16>,
    pub filter: Option<Filter>,
    /// Valid subject filters. If there are any, an operation's subject must match one.
    pub subjects: Vec<Vec<u8>>,
    pub form: Form,
    pub shows_secrets: bool,
    pub shows_utc: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum DissectError {
    #[error(transparent)]
    Input(#[from] CaptureError),
    #[error(transparent)]
    Output(io::Error),
}

/// Output is flushed before each read. What came before an error has been listed, and truncation is only a warning.
pub fn run(
    settings: &Settings,
    input: Box<dyn Read + '_>,
    output: &mut dyn Write,
    warnings: &mut dyn Write,
) -> Result<(), DissectError> {
    let mut capture = Capture::open(input)?;
    let mut dissector = Dissector::new(settings, output, warnings);
    let outcome = dissector.read(&mut capture);
    dissector.finish(outcome)
}

struct Dissector<'a> {
    packets: Packets,
    flows: Flows<Listing<'a>>,
    /// The first link type that could not be read, and how many frames had any such.
    unknown_link: Option<(u16, u64)>,
    headers_cut_count: u64,
}

struct Listing<'a> {
    settings: &'a Settings,
    first_time_ns: Option<i64>,
    saw_nats: bool,
    /// Messages of which not all could be held.
    shortened_count: u64,
    requests: Requests,
    printer: Printer<'a>,
    warnings: Warnings<'a>,
}

impl<'a> Dissector<'a> {
    fn new(settings: &'a Settings, output: &'a mut dyn Write, warnings: &'a mut dyn Write) -> Self {
        let listing = Listing {
            settings,
            first_time_ns: None,
            saw_nats: false,
            shortened_count: 0,
            requests: Requests::default(),
            printer: Printer::new(Out::new(output), settings.form, settings.shows_utc),
            warnings: Warnings::new(warnings),
        };
        let flows = Flows::new([&[NATS_PORT], &settings.ports[..]].concat(), listing);
        Self { packets: Packets::default(), flows, unknown_link: None, headers_cut_count: 0 }
    }

    fn read(&mut self, capture: &mut Capture<'_>) -> Result<(), CaptureError> {
        loop {
            capture.drain(|frame| self.handle_frame(frame))?;
            if capture.has_caught_up() {
                self.flows.settle();
            }
            let out = &mut self.flows.shared.observer.printer.out;
            out.flush();
            if out.has_failed() || !capture.fill()? {
                return Ok(());
            }
        }
    }

    fn handle_frame(&mut self, frame: &Frame<'_>) {
        self.flows.shared.observer.first_time_ns.get_or_insert(frame.stamp.time_ns);
        match self.packets.segment(frame) {
            Ok(segment) => self.flows.handle_segment(&segment, frame.stamp),
            Err(Unread::UnknownLink(link_type)) => self.unknown_link.get_or_insert((link_type, 0)).1 += 1,
            Err(Unread::HeadersCut) => self.headers_cut_count += 1,
            Err(Unread::NoSegment) => {}
        }
    }

    fn finish(mut self, outcome: Result<(), CaptureError>) -> Result<(), DissectError> {
        if !self.flows.shared.observer.printer.out.has_failed() {
            self.flows.finish();
        }
        let Listing { printer, warnings, saw_nats, first_time_ns, shortened_count, settings, .. } =
            &mut self.flows.shared.observer;
        printer.finish();
        printer.out.close().map_err(DissectError::Output)?;
        warnings.finish();
        if let Some((link_type, count)) = self.unknown_link {
            warnings.warn(format_args!("skipped {count} frames of an unsupported link type, such as {link_type}"));
        } else if !*saw_nats && first_time_ns.is_some() {
            warnings.warn("found no NATS traffic; a connection that began before the capture may need --port");
        }
        if let count @ 1.. = self.headers_cut_count {
            warnings.warn(format_args!("skipped {count} frames of which the snap length left too little"));
        }
        if let count @ 1.. = self.flows.forgotten_count {
            warnings.warn(format_args!("too many connections at once: lost track of an idle one {count} times"));
        }
        if *shortened_count > 0 && (settings.filter.is_some() || matches!(settings.form, Form::Tree | Form::Json)) {
            warnings.warn(format_args!("to bound memory, {shortened_count} payloads were read in part or not at all"));
        }
        match outcome {
            Err(truncated @ CaptureError::Truncated(_)) => warnings.warn(truncated),
            outcome => outcome?,
        }
        Ok(())
    }
}

impl Observer for Listing<'_> {
    #[inline]
    fn operation(&mut self, place: &Place, operation: &Operation<'_>) {
        let Settings { filter, subjects, shows_secrets, .. } = self.settings;
        let line = &operation.line;
        self.saw_nats = true;
        let mut item = Item::new(place, operation, *shows_secrets);
        item.elapsed_ns = place.stamp.time_ns - self.first_time_ns.unwrap_or_default();
        if line.verb.has_body() {
            item.request = self.requests.handle_message(place, line);
            self.shortened_count += u64::from(item.missing_len().is_some() && !item.has_gap());
        }
        if (subjects.is_empty() || subjects.iter().any(|wanted| filter_matches(wanted, line.subject)))
            && filter.as_ref().is_none_or(|filter| filter.selects(&item))
        {
            self.printer.print(&item);
        }
    }

    fn notice(&mut self, place: &Place, notice: Notice) {
        self.saw_nats = true;
        self.printer.count(&notice);
        if self.warnings.admit(&notice) {
            // On a terminal, the warning then stands where it happened.
            self.printer.out.flush();
            self.warnings.show(place, &notice);
        }
    }
}
