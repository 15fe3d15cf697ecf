//! Reads the name in a client's certificate.

use rustls::pki_types::CertificateDer;

const COMMON_NAME: [u64; 4] = [2, 5, 4, 3];
const MAX_NAME: usize = 128;

/// The common name of a verified certificate, if it has exactly one that can go into a log.
pub fn common_name(certificate: &CertificateDer<'_>) -> Option<String> {
    let certificate = webpki::EndEntityCert::try_from(certificate).ok()?;
    let subject = yasna::construct_der(|out| {
        out.write_sequence(|out| out.next().write_der(certificate.subject()));
    });
    let attribute = |input: yasna::BERReader<'_, '_>| {
        input.read_sequence(|input| Ok((input.next().read_oid()?, input.next().read_tagged_der()?)))
    };
    let sets = yasna::parse_der(&subject, |input| {
        input.collect_sequence_of(|input| input.collect_set_of(attribute))
    });
    let attributes = sets.ok()?.into_iter().flatten();
    let names: Vec<_> =
        attributes.filter(|(kind, _)| kind.components()[..] == COMMON_NAME).collect();
    let [(_, name)] = &names[..] else { return None };
    let name = str::from_utf8(name.value()).ok()?;
    ((1..=MAX_NAME).contains(&name.len()) && !name.contains(char::is_control)).then(|| name.into())
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DnType, KeyPair};

    use super::*;

    #[test]
    fn only_a_plain_common_name_names_a_client() {
        let named = |name: Option<&str>| {
            let mut params = CertificateParams::default();
            params.distinguished_name = rcgen::DistinguishedName::new();
            params.distinguished_name.push(DnType::OrganizationName, "Example");
            if let Some(name) = name {
                params.distinguished_name.push(DnType::CommonName, name);
            }
            common_name(params.self_signed(&KeyPair::generate().unwrap()).unwrap().der())
        };
        assert_eq!(named(Some("Zoë B")).as_deref(), Some("Zoë B"));
        assert_eq!([None, Some(""), Some("a\nb")].map(named), [None, None, None]);
        let is_taken = |size| named(Some(&"a".repeat(size))).is_some();
        assert_eq!([128, 129].map(is_taken), [true, false]);
    }
}
