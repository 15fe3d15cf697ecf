//! The seccomp filter that hands calls to the broker.

use std::io;
use std::os::fd::OwnedFd;

use libc::{BPF_JEQ, BPF_JGT, BPF_JSET, c_long, sock_filter};

use super::{attributes, names};
use crate::inside::bpf::{ALLOW, OPENS, REFUSE, fail, give, load, test, when};
use crate::{Isolation, sys};

const HOLD: u32 = libc::SECCOMP_RET_USER_NOTIF;
/// The last call that the broker was written for. `file_setattr` is the next.
const LAST_KNOWN: u32 = 468;
/// `setxattrat` and `removexattrat`, without which programs use the older calls.
const NEWER_FORMS: [c_long; 2] = [463, 466];
const SOCKETS: [c_long; 4] =
    [libc::SYS_socket, libc::SYS_bind, libc::SYS_listen, libc::SYS_connect];
/// An `open` with none of these only reads, and is not held.
const CHANGING: i32 = libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC;

/// Puts the calling thread and all that it starts under the filter. Gives the descriptor on which
/// their calls arrive.
pub(in crate::inside) fn apply(isolation: Isolation) -> io::Result<OwnedFd> {
    let mut program = vec![load(0)];
    program.extend(when(BPF_JGT, LAST_KNOWN, &[give(fail(libc::ENOSYS))]));
    let mut on = |calls: &[c_long], body: &[sock_filter]| {
        program.extend(calls.iter().flat_map(|&call| when(BPF_JEQ, call as u32, body)));
    };
    let only_if = |tests: &[Vec<sock_filter>]| [tests.concat(), vec![give(ALLOW)]].concat();
    for &(call, flags) in OPENS {
        // With `O_PATH` the kernel ignores the other flags.
        let handle = test(flags, BPF_JSET, libc::O_PATH as u32, &[give(ALLOW)]);
        on(&[call], &only_if(&[handle, test(flags, BPF_JSET, CHANGING as u32, &[give(HOLD)])]));
    }
    #[cfg(target_arch = "x86_64")]
    on(&[libc::SYS_creat], &[give(HOLD)]);
    on(names::CALLS, &[give(HOLD)]);
    on(attributes::CALLS, &[give(HOLD)]);
    on(&NEWER_FORMS, &[give(fail(libc::ENOSYS))]);
    // A program's own rules would not bind the broker, so it must not believe that it has any.
    on(&[libc::SYS_landlock_create_ruleset], &[give(fail(libc::EOPNOTSUPP))]);
    if isolation == Isolation::Landlock {
        on(&SOCKETS, &[give(HOLD)]);
    }
    // The broker could not read the arguments of a process that had made itself private. Programs
    // give up if that fails, so it succeeds and does nothing.
    let private = test(0, BPF_JEQ, libc::PR_SET_DUMPABLE as u32, &[give(fail(0))]);
    on(&[libc::SYS_prctl], &only_if(&[private]));
    // If init has died, a listener of the sandbox's own would get its calls.
    let listener = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as u32;
    on(&[libc::SYS_seccomp], &only_if(&[test(1, BPF_JSET, listener, &[give(REFUSE)])]));
    program.push(give(ALLOW));
    sys::filter_with_listener(&program)
}
