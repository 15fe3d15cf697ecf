//! The connections that have not shown a credential yet.
//!
//! A full lobby does not turn newcomers away, or a stranger could keep everyone out by holding
//! its places. The address with the most connections loses its oldest.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::{CancellationToken, DropGuard};

pub struct Lobby {
    places: Arc<Semaphore>,
    /// The oldest first.
    guests: Vec<Guest>,
}

struct Guest {
    source: IpAddr,
    evicted: CancellationToken,
    left: CancellationToken,
}

/// A place in the lobby. Dropping it frees the place.
pub struct Place {
    pub evicted: CancellationToken,
    // The place is free before it is struck off, so a full lobby always has someone to evict.
    _permit: OwnedSemaphorePermit,
    _left: DropGuard,
}

impl Lobby {
    pub fn new(places: usize) -> Self {
        Self { places: Arc::new(Semaphore::new(places)), guests: Vec::new() }
    }

    /// Waits only for an evicted connection to be dropped.
    pub async fn enter(&mut self, address: IpAddr) -> Place {
        self.guests.retain(|guest| !guest.left.is_cancelled());
        if self.places.available_permits() == 0 {
            self.evict();
        }
        let permit = self.places.clone().acquire_owned().await.expect("it is never closed");
        let (evicted, left) = (CancellationToken::new(), CancellationToken::new());
        let guest = Guest { source: source(address), evicted: evicted.clone(), left: left.clone() };
        self.guests.push(guest);
        Place { evicted, _permit: permit, _left: left.drop_guard() }
    }

    fn evict(&mut self) {
        let mut counts = HashMap::<_, usize>::new();
        for guest in &self.guests {
            *counts.entry(guest.source).or_default() += 1;
        }
        let most = counts.values().max();
        if let Some(at) = self.guests.iter().position(|guest| counts.get(&guest.source) == most) {
            self.guests.remove(at).evicted.cancel();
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
        let mut lobby = Lobby::new(3);
        let mut places = Vec::new();
        for address in ["192.0.2.1", "2001:db8::1", "2001:db8::2"] {
            places.push(lobby.enter(address.parse().unwrap()).await);
        }
        let mut entering = std::pin::pin!(lobby.enter("192.0.2.2".parse().unwrap()));
        assert!(entering.as_mut().now_or_never().is_none());
        let evicted: Vec<_> = places.iter().map(|place| place.evicted.is_cancelled()).collect();
        assert_eq!(evicted, [false, true, false]);
        places.remove(1);
        entering.await;
    }
}
