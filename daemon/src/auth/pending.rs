//! The connections that have not shown a credential yet.
//!
//! Their number is limited. At the limit, the address with the most connections loses its oldest.
//! If new connections were refused instead, anyone could lock all clients out by holding every
//! slot.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::{CancellationToken, DropGuard};

/// A bounded set of connections that are not authenticated yet.
pub struct PendingConnections {
    slots: Arc<Semaphore>,
    /// The oldest first.
    connections: Vec<PendingConnection>,
}

struct PendingConnection {
    source: IpAddr,
    evicted: CancellationToken,
    left: CancellationToken,
}

/// One connection's share of the limit. Dropping it frees the slot.
pub struct PendingSlot {
    pub evicted: CancellationToken,
    // The permit is dropped before the connection leaves the list, so while no permit is free the
    // list has a connection to evict.
    _permit: OwnedSemaphorePermit,
    _left: DropGuard,
}

impl PendingConnections {
    pub fn new(slots: usize) -> Self {
        Self { slots: Arc::new(Semaphore::new(slots)), connections: Vec::new() }
    }

    /// Waits only for an evicted connection to be dropped.
    pub async fn enter(&mut self, address: IpAddr) -> PendingSlot {
        self.connections.retain(|connection| !connection.left.is_cancelled());
        if self.slots.available_permits() == 0 {
            self.evict();
        }
        let permit = self.slots.clone().acquire_owned().await.expect("it is never closed");
        let (evicted, left) = (CancellationToken::new(), CancellationToken::new());
        let _left = left.clone().drop_guard();
        let source = source(address);
        self.connections.push(PendingConnection { source, evicted: evicted.clone(), left });
        PendingSlot { evicted, _permit: permit, _left }
    }

    fn evict(&mut self) {
        let mut counts = HashMap::<_, usize>::new();
        for connection in &self.connections {
            *counts.entry(connection.source).or_default() += 1;
        }
        let most = counts.values().max();
        if let Some(at) = self.connections.iter().position(|it| counts.get(&it.source) == most) {
            self.connections.remove(at).evicted.cancel();
        }
    }
}

/// One machine may have a whole IPv6 subnet.
fn source(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn the_busiest_source_loses_its_oldest_connection() {
        let mut pending = PendingConnections::new(3);
        let mut slots = Vec::new();
        for address in ["192.0.2.1", "2001:db8::1", "2001:db8::2"] {
            slots.push(pending.enter(address.parse().unwrap()).await);
        }
        let mut entering = std::pin::pin!(pending.enter("192.0.2.2".parse().unwrap()));
        assert!(entering.as_mut().now_or_never().is_none());
        let evicted: Vec<_> = slots.iter().map(|slot| slot.evicted.is_cancelled()).collect();
        assert_eq!(evicted, [false, true, false]);
        slots.remove(1);
        entering.await;
    }
}
