//! The keys of the monitoring port.

use super::{Draft, server};
use crate::config::reader::Reader;
use crate::config::settings::listeners::{Listeners, Monitoring};
use crate::config::value::Value;

/// Each is off unless given, and only one may be on.
#[derive(Default)]
pub struct Ports {
    pub http: Option<u16>,
    pub https: Option<u16>,
}

impl Ports {
    pub fn finish(self, listeners: &mut Listeners, reader: &mut Reader) {
        let key = if reader.origin("", "https_port").is_some() { "https_port" } else { "https" };
        if self.https.is_some() && self.http.is_some() {
            reader.blame("", key, "monitoring has either an HTTP port or an HTTPS port, not both");
        } else if self.https.is_some() && listeners.tls.is_none() {
            reader.blame("", key, "HTTPS needs the certificate of a tls block, or of --tlscert and --tlskey");
        }
        listeners.monitoring.port = self.http.or(self.https);
        listeners.monitoring.is_secure = self.https.is_some();
    }
}

/// Sets the host, and gives the port.
pub fn address(draft: &mut Draft, value: &Value) -> Result<Option<u16>, String> {
    let (host, number) = server::address(value)?;
    draft.config.listeners.monitoring.host = (!host.is_empty()).then(|| host.into());
    server::port(number)
}

pub fn base_path(draft: &mut Draft, value: &Value) -> Result<(), String> {
    let mut segments = Vec::new();
    for segment in value.text()?.split('/') {
        match segment {
            "" | "." => {}
            ".." => _ = segments.pop(),
            _ => segments.push(segment),
        }
    }
    draft.config.listeners.monitoring.base_path = segments.into_iter().flat_map(|segment| ["/", segment]).collect();
    Ok(())
}

pub fn max_closed_clients(draft: &mut Draft, value: &Value) -> Result<(), String> {
    draft.config.listeners.monitoring.max_closed_clients = match value.count()? {
        0 => Monitoring::default().max_closed_clients,
        count => count,
    };
    Ok(())
}
