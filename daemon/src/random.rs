//! Secrets and ids, from the kernel.

use rustix::rand::{GetRandomFlags, getrandom};

pub fn secret() -> [u8; 32] {
    let mut random = [0; 32];
    rustix::io::retry_on_intr(|| getrandom(&mut random, GetRandomFlags::empty()))
        .expect("the kernel neither refuses nor cuts short a request this small");
    random
}

/// 64 random bits in hexadecimal, to name a session, a hub, an approval or a request.
pub fn id() -> String {
    blake3::Hash::from_bytes(secret()).to_hex()[..16].into()
}
