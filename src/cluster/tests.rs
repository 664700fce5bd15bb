//! Topologies of several servers, joined by hand.
