//! Finds the TLS for each server that this one dials. Every file that a config names is read when the config is loaded.

use std::sync::OnceLock;

use super::{Connector, ListenerKind};
use crate::config::{Config, Tls};

#[derive(Default)]
pub struct Connectors {
    /// One for each distinct `tls` block that links of a kind dial with.
    configured: Vec<(ListenerKind, Tls, Connector)>,
    /// For leaf remotes without a `tls` block. Few of them meet TLS, so the system's authorities are read only then.
    implicit: OnceLock<Connector>,
}

impl Connectors {
    pub(super) fn load(config: &Config) -> Result<Self, String> {
        let mut connectors = Self::default();
        let mut add = |block: &str, kind, tls: Option<&Tls>| {
            if let Some(tls) = tls.filter(|tls| connectors.find(kind, tls).is_none()) {
                let connector = Connector::load(tls, kind, config).map_err(|cause| format!("{block} tls: {cause}"))?;
                connectors.configured.push((kind, tls.clone(), connector));
            }
            Ok::<_, String>(())
        };
        add("cluster", ListenerKind::Route, ListenerKind::Route.link_tls(config))?;
        add("gateway", ListenerKind::Gateway, ListenerKind::Gateway.link_tls(config))?;
        for remote in config.links.gateway.iter().flat_map(|gateway| &gateway.remotes) {
            add(&format!("gateway {:?}", remote.name), ListenerKind::Gateway, remote.tls.as_ref())?;
        }
        for remote in &config.links.leafnodes.remotes {
            add("leafnodes remote", ListenerKind::Leaf, remote.tls.as_ref())?;
        }
        Ok(connectors)
    }

    /// `None` if the config that these were loaded from has no such block.
    pub fn find(&self, kind: ListenerKind, tls: &Tls) -> Option<&Connector> {
        self.configured.iter().find(|known| known.0 == kind && known.1 == *tls).map(|(.., connector)| connector)
    }

    /// The connector of a leaf remote that has no `tls` block. The first call reads files.
    pub fn implicit(&self, config: &Config) -> Result<&Connector, String> {
        if let Some(connector) = self.implicit.get() {
            return Ok(connector);
        }
        let connector = Connector::load(&Tls::default(), ListenerKind::Leaf, config)?;
        Ok(self.implicit.get_or_init(|| connector))
    }
}
