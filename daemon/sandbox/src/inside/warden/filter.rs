//! A second seccomp filter, for what namespaces and mounts would have covered and Landlock does
//! not. The first one still holds, and its refusals come before anything here.

use std::io;
use std::os::fd::OwnedFd;

use libc::{BPF_JEQ, BPF_JGT, BPF_JSET, c_long, sock_filter};

use super::attributes;
use crate::sys;

const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
const ASK_INIT: u32 = libc::SECCOMP_RET_USER_NOTIF;
const REFUSE: u32 = fail(libc::EPERM);

// These have the same number on every architecture, and libc does not name them everywhere.
const SYS_SETXATTRAT: c_long = 463;
const SYS_REMOVEXATTRAT: c_long = 466;
/// The last call that this table was written for. `file_setattr` is the next.
const LAST_KNOWN: u32 = 468;

const SOCKETS: [c_long; 4] =
    [libc::SYS_socket, libc::SYS_bind, libc::SYS_listen, libc::SYS_connect];

/// System V's objects and POSIX queues are shared with all of the user's processes.
const IPC: &[c_long] = &[
    libc::SYS_shmget,
    libc::SYS_shmat,
    libc::SYS_shmctl,
    libc::SYS_semget,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_semctl,
    libc::SYS_msgget,
    libc::SYS_msgsnd,
    libc::SYS_msgrcv,
    libc::SYS_msgctl,
    libc::SYS_mq_open,
    libc::SYS_mq_unlink,
];

/// Programs do without these on a file system that lacks them.
const EXTENDED_ATTRIBUTES: &[c_long] = &[
    libc::SYS_setxattr,
    libc::SYS_lsetxattr,
    libc::SYS_fsetxattr,
    SYS_SETXATTRAT,
    libc::SYS_removexattr,
    libc::SYS_lremovexattr,
    libc::SYS_fremovexattr,
    SYS_REMOVEXATTRAT,
];

/// These work on any process of the user's. The first argument names it, and 0 is the caller.
const ON_A_PROCESS: &[c_long] = &[
    libc::SYS_prlimit64,
    libc::SYS_sched_setaffinity,
    libc::SYS_sched_setattr,
    libc::SYS_sched_setparam,
    libc::SYS_sched_setscheduler,
];
/// The same by the second argument, if the first has this value. Others mean a group or a user.
const PRIORITIES: [(c_long, u32); 2] = [(libc::SYS_setpriority, 0), (libc::SYS_ioprio_set, 1)];

/// With TCP Fast Open these connect. The number is that of the argument with the flags.
const SENDS: [(c_long, u32); 3] =
    [(libc::SYS_sendto, 3), (libc::SYS_sendmsg, 2), (libc::SYS_sendmmsg, 3)];

/// Socket options that would take a socket's key away, or lead its packets off the loopback.
const OPTIONS: [(i32, i32); 7] = [
    (libc::IPPROTO_TCP, libc::TCP_MD5SIG),
    (libc::IPPROTO_TCP, libc::TCP_MD5SIG_EXT),
    (libc::IPPROTO_TCP, libc::TCP_ULP),
    (libc::IPPROTO_IP, libc::IP_OPTIONS),
    (libc::IPPROTO_IP, libc::IP_UNICAST_IF),
    (libc::SOL_SOCKET, libc::SO_BINDTODEVICE),
    (libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX),
];

/// File systems have many requests that change a file which is open only for reading. These
/// others do not: `FICLONE`, `FICLONERANGE`, `FS_IOC_GETFLAGS` and `FS_IOC_FIEMAP`.
const FILE_IOCTLS: [u32; 4] = [0x4004_9409, 0x4020_940d, 0x8008_6601, 0xc020_660b];
/// The type of the requests to terminals, and of those that any descriptor takes.
const PLAIN_IOCTLS: u32 = 0x5400;

/// Calls that open a path, and which argument holds the flags.
const OPENS: &[(c_long, u32)] = &[
    (libc::SYS_openat, 2),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, 1),
];

/// Gives the descriptor on which the calls for init arrive.
pub(super) fn apply() -> io::Result<OwnedFd> {
    sys::filter_with_listener(&program())
}

fn program() -> Vec<sock_filter> {
    let mut program = vec![load(0)];
    program.extend(when(BPF_JGT, LAST_KNOWN, &[give(fail(libc::ENOSYS))]));
    let mut on = |calls: &[c_long], body: &[sock_filter]| {
        program.extend(calls.iter().flat_map(|&call| when(BPF_JEQ, call as u32, body)));
    };
    on(&SOCKETS, &[give(ASK_INIT)]);
    on(attributes::CALLS, &[give(ASK_INIT)]);
    on(IPC, &[give(fail(libc::ENOSYS))]);
    on(EXTENDED_ATTRIBUTES, &[give(fail(libc::EOPNOTSUPP))]);

    let own = |index| [test(index, BPF_JEQ, 0, &[give(ALLOW)]), vec![give(REFUSE)]].concat();
    on(ON_A_PROCESS, &own(0));
    for (call, process) in PRIORITIES {
        on(&[call], &[test(0, BPF_JEQ, process, &own(1)), vec![give(REFUSE)]].concat());
    }
    let unless = |index, bits| [test(index, BPF_JSET, bits, &[give(REFUSE)]), vec![give(ALLOW)]];
    for (call, flags) in SENDS {
        on(&[call], &unless(flags, libc::MSG_FASTOPEN as u32).concat());
    }
    // This mode asks for neither reading nor writing, so Landlock lets it open any file or device.
    let neither = libc::O_ACCMODE as u32;
    for &(call, flags) in OPENS {
        let refuse = when(BPF_JEQ, neither, &[give(REFUSE)]);
        on(&[call], &[vec![argument(flags), mask(neither)], refuse, vec![give(ALLOW)]].concat());
    }
    // A lease makes everyone else's `open` of the file wait.
    let lease = test(1, BPF_JEQ, libc::F_SETLEASE as u32, &[give(REFUSE)]);
    on(&[libc::SYS_fcntl], &[lease, vec![give(ALLOW)]].concat());
    // Init could not read the arguments of a process that had made itself private. Programs give
    // up if that fails, so it succeeds and does nothing.
    let private = test(0, BPF_JEQ, libc::PR_SET_DUMPABLE as u32, &[give(fail(0))]);
    on(&[libc::SYS_prctl], &[private, vec![give(ALLOW)]].concat());
    // If init has died, a listener of the sandbox's own would get its calls.
    on(&[libc::SYS_seccomp], &unless(1, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as u32).concat());

    let options = OPTIONS.iter().flat_map(|&(level, name)| {
        test(1, BPF_JEQ, level as u32, &test(2, BPF_JEQ, name as u32, &[give(REFUSE)]))
    });
    on(&[libc::SYS_setsockopt], &options.chain([give(ALLOW)]).collect::<Vec<_>>());

    // One of a pair of datagram sockets can send to any path.
    let mut pairs = vec![argument(1), mask(0xf)];
    for kind in [libc::SOCK_STREAM, libc::SOCK_SEQPACKET] {
        pairs.extend(when(BPF_JEQ, kind as u32, &[give(ALLOW)]));
    }
    on(&[libc::SYS_socketpair], &[pairs, vec![give(REFUSE)]].concat());

    let mut ioctls = vec![argument(1)];
    ioctls.extend(FILE_IOCTLS.iter().flat_map(|&request| when(BPF_JEQ, request, &[give(ALLOW)])));
    ioctls.push(mask(0xff00));
    ioctls.extend(when(BPF_JEQ, PLAIN_IOCTLS, &[give(ALLOW)]));
    on(&[libc::SYS_ioctl], &[ioctls, vec![give(fail(libc::ENOTTY))]].concat());

    program.push(give(ALLOW));
    program
}

const fn fail(errno: i32) -> u32 {
    libc::SECCOMP_RET_ERRNO | errno as u32
}

fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

fn load(offset: u32) -> sock_filter {
    statement(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset)
}

/// Loads an argument's low half, which is all that the kernel uses of those that are tested here.
fn argument(index: u32) -> sock_filter {
    load(16 + 8 * index)
}

fn mask(bits: u32) -> sock_filter {
    statement(libc::BPF_ALU | libc::BPF_AND | libc::BPF_K, bits)
}

fn give(verdict: u32) -> sock_filter {
    statement(libc::BPF_RET | libc::BPF_K, verdict)
}

/// Runs `body` if what was loaded last passes the comparison.
fn when(comparison: u32, value: u32, body: &[sock_filter]) -> Vec<sock_filter> {
    let jf = body.len().try_into().expect("every body here is short");
    let jump = sock_filter { jf, ..statement(libc::BPF_JMP | comparison | libc::BPF_K, value) };
    [&[jump], body].concat()
}

fn test(index: u32, comparison: u32, value: u32, body: &[sock_filter]) -> Vec<sock_filter> {
    [vec![argument(index)], when(comparison, value, body)].concat()
}
