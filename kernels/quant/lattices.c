// The points of GGUF's lattices. A point is two characters, each of which has half of its
// magnitudes' codes as the digits of its distance from '(', lowest first: four digits in base 3, or
// two in base 8.
#include "kernels/quant/block.h"

// clang-format off
static const char *const POINTS[] = {
    // IQ2_XXS
    "((*(,(.(0(2(4(:(<(@(B(D(F(L(R(V(X(^(`(f(r())+)1)5)C)a)m)(***<*`*)+++1+;+=+C+E+I+U+_+a+g+s+(,"
    "*,.,:,H,\\,^,h,/-1-C-a-s-(.,...4.@.D.F.L.N.d.+/C/*040)1+111;1C1U1a1g1k1(2.2:2L2T2^2=3G3(4.4"
    ":4>4J4^475W5(666)7+717C7_7(8,8p8M9(:*:0:F:V:^:`:A;I;(<*<)=+=1=C=Q=(>D>X>g?.@:@j@FB)C+C1C7C;C"
    "=CCCICQCUC_CaCgC(D:DVD^DbD)E1EIEQE[E(F.F:F^FnF3G=G(H)I+I1ICIGI(JRJVJ`JGKgK(L.L2L8L:L^LdL+MEM"
    "sMhNgOiO0P)QOQ(R2R8RXRCS.T+U1UCU[U(VPV7WUW(X,X1Y3YaYE[(^*^0^D^`^+_7_C_2`)a+a1a5aCaUa(bHbjb/c"
    "CcUc*d+e2f+g1g=gCgqg6h^hGi(j<jFjMk_m:n*pLpbp/q(r7sLv+w",
    // IQ2_XS
    "((*(,(.(0(2(4(6(8(:(<(>(@(D(F(H(J(L(N(P(R(V(X(^(`(b(d(h(j(n(p())+)-)/)1)3)5)7)9);)=)C)E)G)I)"
    "M)O)U)[)_)a)g)(***,*.*2*4*:*D*F*L*P*^*f*)+++-+/+1+3+5+7+;+=+C+E+G+I+M+O+Q+U+_+a+g+(,*,,,.,2,"
    "4,:,D,F,L,V,^,)-+-1-?-C-E-a-(.*.,...0.2.4.:.>.D.F.L.R.^.p.x.)/+/1/C/_/e/(0:0@0l0p0)1+1-1/111"
    "315171;1=1C1E1G1I1M1O1U1]1_1a1g1(2*2,2.22242:2D2F2L2^2j2l2)3+3-313C3U3(4*4,4.42444:4D4F4J4L4"
    "X4^4)5+515C5(646J6)7+71737C7O7c7(8,8Z8M9w9(:*:,:.:0:2:4:::D:F:L:^:p:);+;1;C;I;Y;(<<<^<v<)=+="
    "1=A=C=(>D>N>n>)?9?u?(@.@0@:@P@d@r@[AgA.B:B`BdBfB)C+C-C/C1C3C5C7C;C=CCCECGCICKCMCOCUCYC_CaCgC"
    "(D*D,D.D2D4D:DDDFDLD^DbDrD)E+E1E3EAECE(F*F,F.F2F4F8F:FDFFFLF^FjF)G+G1G=GCGoG(H0HFHLH)I+I1ICI"
    "GIOIWI(J2JFJLJ\\J+K(L*L,L.L2L4L:L@LDLFLLL^L)M+M1M5MCMEM(NFNxN)O+O1O;OCOUO_OqO(P.P^PdP;Q[QqQ"
    "(R4RDRLRnR9SCSESbT)U+U1UCUOUWUcUwU(V=WKWiW(X6X1YCYGYsY)[][>\\-]O]W](^*^,^.^2^4^:^B^D^F^L^^^"
    "`^v^x^)_+_-_1_C_M_S_(`:`^```p`v`)a+a1a3a5aCaUaea(bFbtb7c]c(d.d>dTd^d`dvd-e<f^fdflfvf)g+g1gCg"
    "Qgag(h<hXhQiei(j,jFjLjRjAkgkikDlMmumJn5oUo(p*p.p0p:pBpppMqSquq(r*r.rBr^rprCsksYumu0v:v<v@vpv"
    "vv+wawcw@xBxhxxx",
    // IQ2_S
    "((*(,(.(0(2(4(6(8(:(<(>(@(D(F(H(J(L(N(P(R(V(X(Z(\\(^(`(b(d(h(j(p(t(x())+)-)/)1)3)5)7);)=)C)"
    "E)G)I)M)O)Q)S)U)Y)[)_)a)g)i)k)q)s)(***,*.*2*4*:*B*D*F*H*J*L*P*^*b*f*j*r*)+++-+/+1+3+5+7+;+=+"
    "?+A+C+E+G+I+K+M+O+Q+S+U+W+Y+_+a+c+e+g+k+m+q+s+(,*,,,.,0,2,4,6,8,:,>,@,D,F,H,J,L,N,P,R,V,X,^,"
    "`,b,d,h,j,p,)-+---/-1-5-C-G-I-M-O-U-_-a-g-(.*.,...2.4.6.8.:.>.B.D.F.H.J.L.N.P.R.V.X.^.b.j.x."
    ")/+/1/3/5/7/;/C/G/I/M/O/U/_/g/(02040<0@0B0L0n0)1+1-1/111315171;1=1?1C1E1G1I1M1O1Q1S1U1W1Y1[1"
    "_1a1c1g1k1m1q1s1(2*2,2.20222426282:2<2>2@2D2F2H2J2L2N2P2R2V2X2^2`2b2d2h2j2)3+3/31353;3=3C3G3"
    "M3O3_3a3g3(4*4,4.424446484:4>4@4D4F4H4J4L4N4P4R4V4X4^4`4b4d4h4j4p4)5+5-5/515355575;5=5C5E5G5"
    "I5M5O5U5_5a5g5(6,6.62646:6D6F6L6^6x6)7+7-7/7175777;7C7E7G7I7M7O7U7_7a7(8*8,8.82848:8D8F8L8"
    "\\8r8+919C9Q9(:*:,:.:2:4:6:8:::>:B:D:F:L:N:P:X:^:f:j:x:);+;1;3;5;;;C;E;G;M;O;U;_;a;g;(<0<<<"
    "@<B<F<L<d<f<v<)=+=-=/=1=5=7=;===C=E=G=I=M=O=U=_=a=g=(>,>.>2>4>:>D>F>L>Z>^>)?+?1?C?S?(@,@2@4@"
    "D@F@L@f@x@)A+A1AkA0B<BXBdBfB)C+C-C/C1C3C5C7C9C;C=C?CCCECGCICKCMCOCQCSCUCWCYC_CaCgCkCmCqCsC(D"
    "*D,D.D2D4D6D8D:D<D>DDDFDHDJDLDNDPDRDVDXD^D`DbDdDhDjDpD)E+E1E3E5E7E=ECEGEIEMEOEUE_EaE(F*F,F.F"
    "0F2F4F6F8F:F<F>F@FDFFFHFJFLFNFPFRFVFXF^F`FbFdFhFjFpF)G+G-G/G1G3G5G7G;G=GCGEGGGIGMGOGUG]G_GaG"
    "gG(H*H,H.H2H4H:HDHFHLH^HtH)I+I/I1I3I5I7I;I=ICIEIGIIIMIOIUIaIgI(J*J,J.J2J4J:JDJFJLJ^JlJ)K+K1K"
    "CK(L*L,L.L2L4L6L8L:L<L>L@LDLFLHLJLLLNLPLRLVLXL^L`LbLdLhLjL)M+M-M/M1M3M5M7M;M=MCMEMGMIMMMOMUM"
    "_MaMgM(N,N.N2N4N:NDNFNLN\\N^N)O+O-O/O1O3O5O7O;O=OCOEOGOIOMOOOUO_OaOgO(P*P,P.P2P4P:PDPFPLP^P"
    ")Q+Q1Q?QCQ(R*R,R.R2R4R:RDRFRLRTR^R)S+S1SCS(T8TbTvT)U+U-U1U3U5U7U;U=UCUGUIUMUOUUUaUgU(V*V,V.V"
    "2V4V:VDVFVLV^VnV+W1WCWQWqW(X,X.X2X4X:XDXFXLX^X)Y+Y1YCYKY[YiY(ZjZ)[+[1[Y[m[(\\B\\E]q](^*^,^.^"
    "2^4^8^:^>^D^F^L^N^P^R^V^^^b^h^j^)_+_/_1_3_5_7_;_=_C_E_G_I_M_O___a_g_w_(`,`0`2`4`D`F`L`)a+a-a"
    "/a1a3a5a7a;aCaEaGaIaMaOaUa_aaaga(b*b,b.b2b4b:bDbFbLb^bfb)c+c1cAcCc(d,d2d4dDdFdLdrd)e+eCeYe<f"
    "RfTf`frf)g+g/g1g3g5g7g=gCgEgGgIgMgOgUg_gaggg(h,h2h4hDhFhLhTh)i+i1iCiui(j*j,j.j2j4j:jDjFjLj^j"
    "lj)k+k1kCkmkqk(lHlXl)m+m1m?mCmwm(nJnNngo(p,p0p4p<pBpDpFpLprpxpCqYq*r0r<r@rBr`rdrfrvr)s+s1sCs"
    "esss(t8tMu0v@vrvOwcw.x0x:x<x@xdxxx",
    // IQ3_XXS
    "((*(,(1(3(7(8(:(A(J(c(e())+)0)2)9)=)@)B)I)T)`)(***,*1*8*:*A*C*G*Q*W*e*)+/+0+2+=+`+3,G,L,W,c,"
    "e,)-/-B-R-E.\\.0/4/6/K/Y/)0+0002090;0@0B0D0O0P0(1*11181:1)2+2022292@2b2(3*383A3N3^3)4-4P485"
    "<5N5a5-6:7H7(8*8183888:8>8A8J8)9+9-9092999@9[9_9`9(:*:1:7:8:::G:H:U:);0;4;`;d;E<S<+=?=I=d=)?"
    "+?6?M?)@0@2@9@;@P@]@b@(A*A8AAALANA)B+B0B=BRBbB1CCC@DODbD(E.E:EUE4FFF[FCGXG,H7HEHGHSHWHdI8JGJ"
    "HJXJ^J/KMK,LQL\\L=MKM`M-O0O2O@O2PIP`P(Q.Q>QUQ4RBRbR*SSS0T;T?TbT*UAUPV<WJW<XLXNX\\X9YYY7Z\\Z"
    "@[F[L\\-]R]C^+_9_+`-`/`0`B`R`>aHa2bMbRb(c5cCcXc9dId(e*e<e@f",
    // IQ3_S
    "(()(*(-(/(0(1(2(4(6(8(9(=(C(H(J(M(O(Q(S(X(Z(a(d(g(()))*),)0)1)5)8);)?)A)E)L)Y)])b)(*)*-*/*0*"
    "3*6*9*=*@*D*J*M*O*Q*S*`*c*++1+5+8+:+A+C+F+L+P+R+_+a+e+(,3,7,9,<,B,H,K,Q,`,*-,-8-:->-C-I-M-O-"
    "^-c-..1.3.A.R.a.(/*/,/8/:/>/C/P/T/(0)0*0,0001030507080:0A0D0F0T0V0Y0b0(1)1+1.1014191@1C1I1P1"
    "R1`1f1(222527282<2B2H2K2U2X2b2)3,3/3033393?3@3D3I3Z3`3+4-42444A4C4J4N4P4T4)5053595@5B5Q586<6"
    "?6L6N6)7+7072797E7I7Z7`7(8)8+8-8/80828486898;8?8@8B8I8K8M8P8R8_8`8c8e8(9*9093979:9=9A9D9J9Q9"
    "):,:/:9:;:@:G:I:S:W:a:d:(;*;-;1;:;<;A;C;J;P;^;)</<8<;<B<E<I<b<e<,=1=:=G=H=S=`=(>*>/>9>U>Y>-?"
    "1?>?@?K?P?*@1@3@5@7@:@A@C@E@J@L@O@Q@[@a@)A+A-A4A9A;AHAXAbAfA(B2B8BBBDBPB)C0C4C9C;C?C@CICKCOC"
    "UCcC+D1D6D:DADRDXD\\D)E0E2E=EBELEVEcE6FIF)G+G8G:GEG(H,H2H8H<H?HBHIHPH`H*I/I1I3I:I@IEIKIQIUI"
    ")J+J0J5J9JCJHJWJZJ`J,K1K3K8K:KAKEK(L*L<LGLHLaL-M/M9MZM3NDNXN0O5O@OKOQO*P0P4P:PHPLPOPRP^PdP)Q"
    "+Q-Q2Q9QBQbQ(R1R;R@RFRSR*S/S0S?SLSQS]ScS)T,T8TBTNT2U>UQUSUJV*W,W:W1X3X5XAXCXXX(Y8Y?Y\\Y2ZDZ"
    "JZUZZZ`Z([4[9[H[=\\K\\Z\\(]+]D]X]-^H^1_3_(`,`/`8`:`F`H`T`Z`*a1a<aKaMa)b,b0b6b9b@bQb*cBcEcSc"
    ")d-d3d8dPd:eJe*fAf(g",
};
// clang-format on

void lattice_point(const Lattice *lattice, int index, uint8_t *codes) {
    const char *halves = POINTS[lattice->points] + 2 * index;
    for (int half = 0; half < 2; half++) {
        int digits = halves[half] - '(';
        if (lattice->point_size == 4) {
            *codes++ = (uint8_t)(digits % 8);
            *codes++ = (uint8_t)(digits / 8);
        }
        for (int i = 0; lattice->point_size == 8 && i < 4; i++, digits /= 3) {
            *codes++ = (uint8_t)(digits % 3);
        }
    }
}
