//! The settings that join a run's two servers on loopback. All that the link does not need stays at its default.

use crate::tools::bench::scenario::Link;

/// One server's part in a link.
#[derive(Clone, Copy)]
pub enum LinkEnd {
    Accepting(Link),
    /// Dials the other server's port for links.
    Dialing(Link, u16),
}

impl LinkEnd {
    /// Whether the server needs a port for links. Every member of a cluster has one.
    pub fn listens(self) -> bool {
        !matches!(self, Self::Dialing(Link::Leaf, _))
    }

    /// The block for its config file. `own_port` is present if it listens.
    pub fn config_block(self, own_port: Option<u16>) -> String {
        let listen = own_port.map(|port| format!("  listen: \"127.0.0.1:{port}\"\n")).unwrap_or_default();
        let dial = match self {
            Self::Accepting(_) => String::new(),
            Self::Dialing(Link::Route, port) => format!("  routes: [\"nats://127.0.0.1:{port}\"]\n"),
            Self::Dialing(Link::Leaf, port) => format!("  remotes: [{{url: \"nats://127.0.0.1:{port}\"}}]\n"),
        };
        let (Self::Accepting(link) | Self::Dialing(link, _)) = self;
        match link {
            Link::Route => format!("cluster {{\n  name: bench\n{listen}{dial}}}\n"),
            Link::Leaf => format!("leafnodes {{\n{listen}{dial}}}\n"),
        }
    }
}
