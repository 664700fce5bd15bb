//! Certificate policies (RFC 5280, section 6.1), for a verifier that accepts any policy. A chain fails only if it maps
//! `anyPolicy`, or if one of its certificates requires a policy and none is valid along the whole chain.
//!
//! No caller asks which policies are valid, so only the last level of the RFC's tree is kept.

use std::collections::HashSet;

use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::{ParsedExtension, PolicyMapping};

/// The identifier 2.5.29.32.0, as DER has it.
const ANY_POLICY: &[u8] = &[0x55, 0x1d, 0x20, 0x00];

/// `chain` begins with the peer's certificate, and leaves out the trusted one.
pub fn are_satisfied(chain: &[&X509Certificate<'_>]) -> bool {
    let Some((leaf, issuers)) = chain.split_first() else { return true };
    let mut path = Path::new();
    for issuer in issuers.iter().rev() {
        let rules = PolicyRules::of(issuer);
        let is_self_issued = issuer.subject().as_raw() == issuer.issuer().as_raw();
        path.narrow(&rules.policies, is_self_issued);
        if !path.map(rules.mappings) {
            return false;
        }
        path.count_down(&rules, is_self_issued);
    }
    let rules = PolicyRules::of(leaf);
    path.narrow(&rules.policies, false);
    let needs_policy = path.until_explicit <= 1 || rules.require_explicit == Some(0);
    !needs_policy || !path.expected.is_empty()
}

/// What one certificate says about policies. Each number counts the certificates that may follow before it applies.
#[derive(Default)]
struct PolicyRules<'a> {
    policies: HashSet<&'a [u8]>,
    mappings: &'a [PolicyMapping<'a>],
    require_explicit: Option<u32>,
    inhibit_mapping: Option<u32>,
    inhibit_any: Option<u32>,
}

impl<'a> PolicyRules<'a> {
    fn of(certificate: &'a X509Certificate<'_>) -> Self {
        let mut rules = Self::default();
        for extension in certificate.extensions() {
            match extension.parsed_extension() {
                ParsedExtension::CertificatePolicies(policies) => {
                    rules.policies = policies.iter().map(|policy| policy.policy_id.as_bytes()).collect();
                }
                ParsedExtension::PolicyMappings(given) => rules.mappings = &given.mappings,
                ParsedExtension::PolicyConstraints(constraints) => {
                    rules.require_explicit = constraints.require_explicit_policy;
                    rules.inhibit_mapping = constraints.inhibit_policy_mapping;
                }
                ParsedExtension::InhibitAnyPolicy(inhibit) => rules.inhibit_any = Some(inhibit.skip_certs),
                _ => {}
            }
        }
        rules
    }
}

/// The state of the validation on its way down a chain. Each count says how many more certificates may come before its
/// rule applies.
struct Path<'a> {
    /// The policies by which the next certificate can continue the chain.
    expected: HashSet<&'a [u8]>,
    until_explicit: u32,
    until_no_mapping: u32,
    until_no_any: u32,
}

impl<'a> Path<'a> {
    fn new() -> Self {
        let never = u32::MAX;
        Self { expected: [ANY_POLICY].into(), until_explicit: never, until_no_mapping: never, until_no_any: never }
    }

    /// Keeps the policies that the next certificate has too.
    fn narrow(&mut self, policies: &HashSet<&'a [u8]>, is_self_issued: bool) {
        let expects_any = self.expected.contains(ANY_POLICY);
        let named = policies.iter().copied().filter(|&policy| policy != ANY_POLICY);
        let named: HashSet<_> = named.filter(|policy| expects_any || self.expected.contains(policy)).collect();
        if policies.contains(ANY_POLICY) && (self.until_no_any > 0 || is_self_issued) {
            self.expected.extend(named);
        } else {
            self.expected = named;
        }
    }

    /// Replaces the issuer's policies by their equivalents. Returns whether the mappings are valid.
    fn map(&mut self, mappings: &'a [PolicyMapping<'a>]) -> bool {
        let pairs = mappings.iter().map(|it| (it.issuer_domain_policy.as_bytes(), it.subject_domain_policy.as_bytes()));
        if pairs.clone().any(|(from, to)| from == ANY_POLICY || to == ANY_POLICY) {
            return false;
        }
        let holds = |policy| self.expected.contains(policy) || self.expected.contains(ANY_POLICY);
        let applied = pairs.clone().filter(|&(from, _)| self.until_no_mapping > 0 && holds(from));
        let equivalents: Vec<_> = applied.map(|(_, to)| to).collect();
        for (from, _) in pairs {
            self.expected.remove(from);
        }
        self.expected.extend(equivalents);
        true
    }

    fn count_down(&mut self, rules: &PolicyRules<'_>, is_self_issued: bool) {
        let next = |count: u32, limit: Option<u32>| {
            count.saturating_sub(u32::from(!is_self_issued)).min(limit.unwrap_or(u32::MAX))
        };
        self.until_explicit = next(self.until_explicit, rules.require_explicit);
        self.until_no_mapping = next(self.until_no_mapping, rules.inhibit_mapping);
        self.until_no_any = next(self.until_no_any, rules.inhibit_any);
    }
}
