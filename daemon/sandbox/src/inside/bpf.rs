//! The pieces of the seccomp filters that are written out by hand.

use libc::sock_filter;

pub(super) const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
pub(super) const REFUSE: u32 = fail(libc::EPERM);

/// Calls that open a path, and which argument holds the flags.
pub(super) const OPENS: &[(libc::c_long, u32)] = &[
    (libc::SYS_openat, 2),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, 1),
];

pub(super) const fn fail(errno: i32) -> u32 {
    libc::SECCOMP_RET_ERRNO | errno as u32
}

fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

pub(super) fn load(offset: u32) -> sock_filter {
    statement(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset)
}

/// Loads an argument's low half, which is all that the kernel uses of those that are tested here.
pub(super) fn argument(index: u32) -> sock_filter {
    load(16 + 8 * index)
}

pub(super) fn mask(bits: u32) -> sock_filter {
    statement(libc::BPF_ALU | libc::BPF_AND | libc::BPF_K, bits)
}

pub(super) fn give(verdict: u32) -> sock_filter {
    statement(libc::BPF_RET | libc::BPF_K, verdict)
}

/// Runs `body` if what was loaded last passes the comparison.
pub(super) fn when(comparison: u32, value: u32, body: &[sock_filter]) -> Vec<sock_filter> {
    let jf = body.len().try_into().expect("every body here is short");
    let jump = sock_filter { jf, ..statement(libc::BPF_JMP | comparison | libc::BPF_K, value) };
    [&[jump], body].concat()
}

pub(super) fn test(
    index: u32,
    comparison: u32,
    value: u32,
    body: &[sock_filter],
) -> Vec<sock_filter> {
    [vec![argument(index)], when(comparison, value, body)].concat()
}
