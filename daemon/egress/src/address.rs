//! Tells the internet's addresses from those of this machine and of the networks around it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// Each range with the length of its prefix, from IANA's special-purpose registry.
const SPECIAL_V4: [([u8; 4], u32); 15] = [
    ([0, 0, 0, 0], 8),        // Linux takes 0.0.0.0 for this machine.
    ([10, 0, 0, 0], 8),       // Private.
    ([100, 64, 0, 0], 10),    // Carrier-grade NAT, which mesh VPNs use.
    ([127, 0, 0, 0], 8),      // Loopback.
    ([168, 63, 129, 16], 32), // Not in the registry: Azure's services for a virtual machine.
    ([169, 254, 0, 0], 16),   // Link-local, where clouds serve credentials.
    ([172, 16, 0, 0], 12),    // Private.
    ([192, 0, 0, 0], 24),     // Protocol assignments.
    ([192, 0, 2, 0], 24),     // Documentation.
    ([192, 88, 99, 0], 24),   // 6to4 relays.
    ([192, 168, 0, 0], 16),   // Private.
    ([198, 18, 0, 0], 15),    // Benchmarks.
    ([198, 51, 100, 0], 24),  // Documentation.
    ([203, 0, 113, 0], 24),   // Documentation.
    ([224, 0, 0, 0], 3),      // Multicast, reserved and broadcast.
];

/// Whether a connection to this address goes to one host on the internet.
pub fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => !SPECIAL_V4.iter().any(|&(start, prefix)| {
            (address.to_bits() ^ u32::from_be_bytes(start)) >> (32 - prefix) == 0
        }),
        IpAddr::V6(address) => is_public_v6(address),
    }
}

fn is_public_v6(address: Ipv6Addr) -> bool {
    match address.segments() {
        // NAT64 and 6to4 lead to the IPv4 address that they hold.
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
            is_public(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)).into())
        }
        // Protocol assignments, Teredo among them, and documentation.
        [0x2001, 0..0x200 | 0xdb8, ..] | [0x3fff, 0..0x1000, ..] => false,
        [first, ..] => (0x2000..0x4000).contains(&first),
    }
}
