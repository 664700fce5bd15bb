//! The time zones that a stream's schedules name. Each is read from the system's database on another thread, once.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use jiff::tz::TimeZone;

use crate::store::{Store, Wait};

/// More than the database has. Only spellings in other letter cases can reach it, and then all are read again.
const ZONES_MAX: usize = 2048;
const NAME_BYTES_MAX: usize = 64;

#[derive(Default)]
pub struct Zones(HashMap<Box<str>, Arc<OnceLock<Option<TimeZone>>>>);

impl Zones {
    /// `None` if there is no such zone.
    pub fn get(&mut self, store: &mut Store, name: &[u8]) -> Result<Option<TimeZone>, Wait> {
        let name = match str::from_utf8(name) {
            Ok("UTC") => return Ok(Some(TimeZone::UTC)),
            Ok(name) if (1..=NAME_BYTES_MAX).contains(&name.len()) => name,
            _ => return Ok(None),
        };
        if let Some(slot) = self.0.get(name) {
            let zone = slot.get().ok_or(Wait)?.clone();
            if zone.is_none() {
                self.0.remove(name);
            }
            return Ok(zone);
        }
        if self.0.len() >= ZONES_MAX {
            self.0.clear();
        }
        let (slot, name) = (Arc::clone(self.0.entry(name.into()).or_default()), name.to_owned());
        store.spawn_blocking(move || {
            let zone = if name == "Local" { Some(TimeZone::system()) } else { TimeZone::get(&name).ok() };
            slot.get_or_init(|| zone.filter(|zone| !zone.is_unknown()));
        });
        Err(Wait)
    }
}
